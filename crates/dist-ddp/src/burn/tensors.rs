//! Tensors whose number of dimensions is known only at run time, and the values that hold them.

use std::any::Any;

use burn::tensor::{Bool, DType, Device, Gradients, Int, Tensor};

/// What goes into a [`Unit`](super::Unit) or comes out of it: a tensor, or a tuple, `Vec` or `Option` of them.
pub trait Tensors: Clone + 'static {
    /// Replaces each float tensor by one with as many dimensions.
    #[doc(hidden)]
    fn map_floats(self, replace: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self;
}

/// A float tensor. *Flat* ones have one dimension, and are not on an autodiff device.
pub trait AnyTensor: Any {
    fn boxed(&self) -> Box<dyn AnyTensor>;
    fn shape(&self) -> Vec<usize>;
    fn dtype(&self) -> DType;
    fn device(&self) -> Device;
    fn is_tracked(&self) -> bool;
    fn flat(&self) -> Tensor<1>;
    /// `flat` in this tensor's shape, and with its autodiff settings.
    fn like(&self, flat: Tensor<1>) -> Box<dyn AnyTensor>;
    /// The same values in no graph, or as a new leaf.
    fn cut(&self, requires_gradient: bool) -> Box<dyn AnyTensor>;
    /// NaNs that take no memory, in this tensor's shape and with its autodiff settings.
    fn blank(&self) -> Box<dyn AnyTensor>;
    /// The same values in a graph, and the leaf at which their gradient arrives.
    fn anchored(&self) -> [Box<dyn AnyTensor>; 2];
    /// A number whose gradient with respect to this tensor is `flat`.
    fn dot(&self, flat: Tensor<1>) -> Tensor<1>;
    /// The flat gradient of a leaf.
    fn take_gradient(&self, gradients: &mut Gradients) -> Option<Tensor<1>>;
}

impl<const D: usize> AnyTensor for Tensor<D> {
    fn boxed(&self) -> Box<dyn AnyTensor> {
        Box::new(self.clone())
    }

    fn shape(&self) -> Vec<usize> {
        self.dims().into()
    }

    fn dtype(&self) -> DType {
        Tensor::dtype(self)
    }

    fn device(&self) -> Device {
        Tensor::device(self)
    }

    fn is_tracked(&self) -> bool {
        Tensor::is_tracked(self)
    }

    fn flat(&self) -> Tensor<1> {
        self.clone().without_autodiff().reshape([self.dims().iter().product::<usize>()])
    }

    fn like(&self, flat: Tensor<1>) -> Box<dyn AnyTensor> {
        Box::new(leaf_like(self, flat.cast(self.dtype()).reshape(self.shape()), self.is_require_grad()))
    }

    fn cut(&self, requires_gradient: bool) -> Box<dyn AnyTensor> {
        Box::new(leaf_like(self, self.clone().without_autodiff(), requires_gradient))
    }

    fn blank(&self) -> Box<dyn AnyTensor> {
        Box::new(leaf_like(self, filled(f32::NAN, self.dims(), &self.device(), self.dtype()), self.is_require_grad()))
    }

    // The result is no leaf itself, so Burn refuses a second backward pass through it, whose gradient would be lost.
    fn anchored(&self) -> [Box<dyn AnyTensor>; 2] {
        let values = self.clone().autodiff();
        let anchor = leaf_like(&values, filled(0.0, self.dims(), &self.device(), self.dtype()), true);
        [Box::new(values + anchor.clone()), Box::new(anchor)]
    }

    fn dot(&self, flat: Tensor<1>) -> Tensor<1> {
        (self.clone() * leaf_like(self, flat.reshape(self.shape()), false)).sum().cast(DType::F32)
    }

    fn take_gradient(&self, gradients: &mut Gradients) -> Option<Tensor<1>> {
        self.grad_remove(gradients).map(|gradient| gradient.flat())
    }
}

/// One number, repeated by a view.
pub(super) fn filled<const D: usize>(value: f32, shape: [usize; D], device: &Device, dtype: DType) -> Tensor<D> {
    Tensor::<D>::full([1; D], value, (&device.clone().inner(), dtype)).expand(shape)
}

fn leaf_like<const D: usize>(like: &Tensor<D>, inner: Tensor<D>, requires_gradient: bool) -> Tensor<D> {
    match like.gradient_checkpointing_strategy() {
        Some(strategy) => {
            inner.autodiff().with_gradient_checkpointing_strategy(strategy).set_require_grad(requires_gradient)
        }
        None => inner,
    }
}

pub(super) fn downcast<const D: usize>(tensor: Box<dyn AnyTensor>) -> Tensor<D> {
    *(tensor as Box<dyn Any>).downcast().expect("a replacement has as many dimensions")
}

/// The float tensors of `value`, in order.
pub(super) fn floats(value: &impl Tensors) -> Vec<Box<dyn AnyTensor>> {
    let mut found = Vec::new();
    value.clone().map_floats(&mut |tensor| (found.push(tensor.boxed()), tensor.boxed()).1);
    found
}

impl<const D: usize> Tensors for Tensor<D> {
    fn map_floats(self, replace: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
        downcast(replace(&self))
    }
}

impl<const D: usize> Tensors for Tensor<D, Int> {
    fn map_floats(self, _: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
        self
    }
}

impl<const D: usize> Tensors for Tensor<D, Bool> {
    fn map_floats(self, _: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
        self
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn map_floats(self, replace: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
        self.map(|value| value.map_floats(replace))
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn map_floats(self, replace: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
        self.into_iter().map(|value| value.map_floats(replace)).collect()
    }
}

macro_rules! impl_tuples {
    ($(($($T:ident $place:tt),*))*) => {$(
        impl<$($T: Tensors),*> Tensors for ($($T,)*) {
            fn map_floats(self, replace: &mut dyn FnMut(&dyn AnyTensor) -> Box<dyn AnyTensor>) -> Self {
                ($(self.$place.map_floats(replace),)*)
            }
        }
    )*};
}

impl_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, E 3));
