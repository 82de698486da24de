defaults:
  - using
  - reading
  - _self_

output: ??? # a .jsonl file of pairs, which trains as it is
negatives: 3 # how many are added to each row
margin: 0.0 # a negative's cosine must be more than this below the positive's; null takes any document

hydra:
  help:
    template: |
      Add to each pair the wrong documents that a model finds closest to its query.

        python -m project.mine model=RUN data.path=pairs.csv output=mined.jsonl

      == Settings: change with key=value ==

      $CONFIG
      docs/using.md says what each does.
