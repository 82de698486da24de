# A control: the shape of a good answer, with no content.
defaults:
  - parts/settings
  - _self_

use_teacher_prompt: false
providers:
  format:
    kind: text
    text: Answer with a single word or a short sentence.
