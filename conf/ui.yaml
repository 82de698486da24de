defaults:
  - command
  - _self_

port: 5000 # on 127.0.0.1
tracking:
  uri: null # null is MLFLOW_TRACKING_URI, else sqlite:///outputs/mlflow.db

hydra:
  help:
    template: |
      Start MLflow's UI on 127.0.0.1. Settings, changed with key=value:

      $CONFIG
