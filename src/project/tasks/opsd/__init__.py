"""On-policy self-distillation from a teacher with privileged context."""
