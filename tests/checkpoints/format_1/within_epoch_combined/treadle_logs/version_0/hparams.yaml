loader: combined
rate: 0.5
root: data
