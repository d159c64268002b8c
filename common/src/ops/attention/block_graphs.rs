//! How cuDNN is told of a block's tensors. One buffer has other sizes for each kind of operation.

use cudnn::TensorSpec;

use super::block::Block;

type Named<'a> = (&'a str, TensorSpec);

impl Block {
    /// For a norm, as (tokens, width, 1, 1). A scale has one token.
    pub fn rows<'a>(&self, name: &'a str) -> Named<'a> {
        let storage = self.storage(name);
        (name, storage.spec_as(&[storage.elements() / self.width(name), self.width(name), 1, 1]))
    }

    /// For a matmul, as (1, rows, columns).
    pub fn matrix<'a>(&self, name: &'a str) -> Named<'a> {
        let storage = self.storage(name);
        (name, storage.spec_as(&[1, storage.dims[0], storage.dims[1]]))
    }

    /// A weight as the second operand, (1, inputs, outputs): only its strides transpose it.
    pub fn weight<'a>(&self, name: &'a str) -> Named<'a> {
        let storage = self.storage(name);
        let [outputs, inputs] = [storage.dims[0], storage.dims[1]];
        (name, storage.spec_as(&[1, inputs, outputs]).with_strides(&[inputs * outputs, 1, inputs]))
    }

    /// For RoPE, as (heads, tokens, D), so that a table of (1, tokens, D) serves every head.
    pub fn heads<'a>(&self, name: &'a str) -> Named<'a> {
        let (size, width) = (self.attention.head_dim, self.width(name));
        (
            name,
            self.storage(name)
                .spec_as(&[width / size, self.tokens(), size])
                .with_strides(&[size, width, 1]),
        )
    }
}
