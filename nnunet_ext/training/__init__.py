"""The parts of a training run, and the trainer that connects them."""
