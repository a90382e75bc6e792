loader: shuffled
rate: 0.5
root: data
