loader: stream
rate: 0.5
root: data
