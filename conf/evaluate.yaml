defaults:
  - using
  - reading
  - _self_

output: null # a .json file for the metrics and their intervals; null only prints them

task:
  matryoshka_dims: [] # also score embeddings cut to these lengths
  scorer: match # for a model that answers: match, relaxed, or file.py:function

hydra:
  help:
    template: |
      Score a model on pairs or on questions, with 95% intervals.

        python -m project.evaluate model=RUN data.path=test.jsonl output=scores.json
        python -m project.evaluate backbone=siglip data.path=test.jsonl      an untuned model

      == Settings: change with key=value ==

      $CONFIG
      docs/using.md says what each does.
