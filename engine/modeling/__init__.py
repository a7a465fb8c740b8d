"""What layers and models are both written against: a batch, a config, a shard, and a checkpoint's weights."""
