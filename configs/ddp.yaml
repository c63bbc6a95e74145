# Use every GPU, through DDP.
trainer:
  devices: auto
