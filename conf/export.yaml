defaults:
  - using
  - _self_

output: ??? # a new folder, or an earlier export
dtype: float32 # of the saved weights: float32, bfloat16 or float16

tracking:
  log: false # also log the export to MLflow, as a pyfunc model
  register: null # and register it under this name
  uri: null # null is the run's store, else MLFLOW_TRACKING_URI, else sqlite:///outputs/mlflow.db
  experiment: null # null is the run's, else vlmtune

hydra:
  help:
    template: |
      Write one standalone folder, with the adapter folded in, that stock libraries load.

        python -m project.export model=RUN output=DIR
        python -m project.export model=RUN output=DIR dtype=bfloat16 tracking.register=NAME

      == Settings: change with key=value ==

      $CONFIG
      docs/using.md says what each does.
