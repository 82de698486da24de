name: dare # drop elements at random, rescale the rest, and average
density: 0.5 # the chance that an element is kept
seed: 0 # for which elements are dropped
