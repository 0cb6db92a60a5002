"""From annotations to a `Batch`: the sampler, mosaics, transforms and the online vocabulary."""
