"""What train.py needs beside its two stages: settings, rewards, pretrained weights, the run folder, processes."""
