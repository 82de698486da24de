# @package privileged_profile.providers.reference
kind: columns
gold: true # it gives the answer away
labels: # column: the label of its block
  hint: Reference reasoning
  answer: Reference answer
