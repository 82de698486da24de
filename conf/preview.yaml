defaults:
  - train
  - _self_

hydra:
  run:
    dir: .
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${random_suffix:}_preview
    subdir: .
  callbacks:
    sweep:
      _target_: hydra.experimental.callback.Callback # which does nothing
  help:
    template: |
      Show what python -m project.train would do with the same arguments, without reading the model's weights.

        python -m project.preview backbone=qwen2_vl data.path=pairs.jsonl

      == Groups: choose with group=option ==

      $APP_CONFIG_GROUPS
      == Settings: change with key.name=value ==

      $CONFIG
