# The least that runs the shipped `demo` run. What a subnet needs follows from the model in its owner's spec.
version: "0.1.0"

compute_spec:
  miner: &neuron
    cpu:
      min_cores: 1
      recommended_cores: 4
      architecture: "x86_64"
    gpu:
      required: false
    memory:
      min_ram: 2 # GB
    storage:
      min_space: 10 # GB, most of it PyTorch
    os:
      name: "Linux"
  # A validator trains one update of its own in each round, so it needs what a miner needs.
  validator: *neuron

network_spec:
  bandwidth:
    download: 10 # Mbit/s
    upload: 10
