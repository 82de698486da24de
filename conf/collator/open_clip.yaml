family: clip
