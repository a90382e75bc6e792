loader: torchdata
rate: 0.5
root: data
