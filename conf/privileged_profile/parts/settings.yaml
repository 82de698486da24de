# @package privileged_profile
providers: {} # each adds to the teacher's context, in order; null removes one
include_gold: true # false withholds providers marked gold, and rows' own teacher prompts
use_teacher_prompt: true # a row's teacher_prompt replaces the built one
repeat_question: true # end the context with the question, so that the teacher answers it and doesn't echo the context
bbox_format: auto # pixels, 0-1 or 0-1000; auto is 0-1 if no number is above 1, and pixels otherwise
central_crop: false # with no box and no position, crop the central half
shuffle: false # a control: give each row another row's context
