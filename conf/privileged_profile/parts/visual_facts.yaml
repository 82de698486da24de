# @package privileged_profile.providers.visual_facts
kind: columns
labels: # column: the label of its block
  visual_fact: Visual facts
  visual_facts: Visual facts
  visual_fact_hint: Visual hint
  visual_fact_deplot: Chart as a table
