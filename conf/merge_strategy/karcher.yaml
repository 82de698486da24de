name: karcher # the spherical mean, which ignores the order of the inputs
