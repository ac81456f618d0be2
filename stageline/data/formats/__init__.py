"""Binary files: arrays, token files, TFRecords and weights. TensorFlow's checkpoints are in `data.tensorflow`."""
