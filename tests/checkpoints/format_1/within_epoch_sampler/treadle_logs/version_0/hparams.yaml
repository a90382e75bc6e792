loader: sampler
rate: 0.5
root: data
