loader: list
rate: 0.5
root: data
