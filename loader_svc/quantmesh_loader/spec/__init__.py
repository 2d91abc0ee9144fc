"""What families are described with: config readers, RoPE, and the tensors of each kind of block."""
