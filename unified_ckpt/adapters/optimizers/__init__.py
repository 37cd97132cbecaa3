"""A live optimizer's state, on its way into a checkpoint and back.

State takes the first of three forms that can hold it:

1. Elementwise tensors and scalars, by parameter name. This reshards to any layout.
2. Opaque: the state of one stepped tensor as it is, such as Adafactor's. It fits wherever that tensor is cut alike.
3. Each rank's whole `state_dict()`. It fits where all the optimizer's tensors are cut alike.
"""
