loader: workers
rate: 0.5
root: data
