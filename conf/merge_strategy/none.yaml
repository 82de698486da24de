name: none # no merge: model/ is the best checkpoint
