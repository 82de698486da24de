# A control: the teacher sees what the student sees.
defaults:
  - parts/settings
  - _self_

use_teacher_prompt: false
