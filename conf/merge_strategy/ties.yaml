name: ties # keep each input's largest elements, and average those that agree in sign
density: 0.2 # the share of each tensor's elements that is kept
