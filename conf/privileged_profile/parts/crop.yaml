# @package privileged_profile.providers.crop
kind: crop
keep_image: true # beside the full image; false puts the crop in its place
text: The {nth} image is a close-up of the relevant region. # said when there is a crop; {nth} is its place
