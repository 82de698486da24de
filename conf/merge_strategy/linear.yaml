name: linear # the weighted mean of the updates
