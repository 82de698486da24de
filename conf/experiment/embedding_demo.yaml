# @package _global_
# Emoji pictures to their Unicode names, sized for a laptop's CPU.
data:
  path: ${embedded_set:emoji}
collator:
  image_size: 256
trainer:
  max_epochs: ${unless_set:${.max_steps},2}
