lr: 0.1
hydra:
  job: {chdir: true}
  run: {dir: "Ada's runs/${now:%M%S%f}"}
  sweep: {dir: "sweeps/${now:%M%S%f}"}
