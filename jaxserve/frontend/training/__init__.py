"""What a training loop does to an embedded model: new weights, sleep and wake."""
