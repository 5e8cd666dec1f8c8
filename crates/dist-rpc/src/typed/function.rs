//! What can be called: a name, which takes and gives plain bytes, or a typed [`Function`] or [`Method`].

use std::any::{Any, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::{self, Unsendable};
use super::shape::{digest_names, shorten};
use crate::link::wire::Action;
use crate::link::{Body, Outgoing, Payload};
use crate::state::{Answer, Object, Wants};

/// A function's name with the types of its argument and its result. Several arguments are a tuple or a struct.
///
/// Caller and callee usually share one constant. If their types differ, the call fails with
/// [`TypeMismatch`](crate::RpcError::TypeMismatch).
///
/// ```
/// const ADD: dist_rpc::Function<(i64, i64), i64> = dist_rpc::Function::new("add");
/// ```
pub struct Function<A, R> {
    pub(crate) name: &'static str,
    types: PhantomData<fn(A) -> R>,
}

/// Like a [`Function`], but called on a `T` that lives on the callee, through a [`RemoteRef`](crate::RemoteRef).
///
/// Functions and methods share one set of names.
pub struct Method<T, A, R> {
    pub(crate) name: &'static str,
    types: PhantomData<fn(&T, A) -> R>,
}

impl<A, R> Function<A, R> {
    /// The function of this name, which has at most 256 bytes.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    pub(crate) fn digest() -> u64 {
        digest_names(&[type_name::<A>(), type_name::<R>()])
    }

    pub(crate) fn describe() -> String {
        shorten(type_name::<Self>())
    }
}

impl<T, A, R> Method<T, A, R> {
    /// The method of this name, which has at most 256 bytes.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    pub(crate) fn digest() -> u64 {
        digest_names(&[type_name::<T>(), type_name::<A>(), type_name::<R>()])
    }

    pub(crate) fn describe() -> String {
        shorten(type_name::<Self>())
    }
}

// Deriving these would ask the same of the type parameters.
macro_rules! copy_and_debug {
    ($name:ident<$($parameter:ident),*>) => {
        impl<$($parameter),*> Clone for $name<$($parameter),*> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($parameter),*> Copy for $name<$($parameter),*> {}

        impl<$($parameter),*> fmt::Debug for $name<$($parameter),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:?})", Self::describe(), self.name)
            }
        }
    };
}
copy_and_debug!(Function<A, R>);
copy_and_debug!(Method<T, A, R>);

/// Something to call: a `&str`, whose arguments and result are plain bytes, or a typed [`Function`].
pub trait Procedure: Sealed {
    /// What a caller passes, by reference.
    type Args: ?Sized;
    /// What a handler receives.
    type Input: 'static;
    /// What a handler gives, and its caller gets.
    type Output: 'static;

    #[doc(hidden)]
    const CODEC: Codec<Self::Args, Self::Input, Self::Output>;

    /// The name under which it is registered.
    fn name(&self) -> &str;
}

pub trait Sealed {}

/// Decodes a payload, or tells why it cannot.
pub(crate) type Decode<T> = fn(Payload) -> Result<T, String>;

/// How the values of one kind of procedure become payloads, and back.
pub struct Codec<Args: ?Sized, Input, Output> {
    pub(crate) digest: fn() -> u64,
    pub(crate) describe: fn() -> String,
    pub(crate) encode_args: for<'a> fn(&'a Args, usize) -> Result<Outgoing<'a>, Unsendable>,
    pub(crate) decode_args: Decode<Input>,
    pub(crate) answer: fn(Output, Wants) -> Answer,
    pub(crate) decode_result: Decode<Output>,
}

impl Sealed for &str {}

impl Procedure for &str {
    type Args = [u8];
    type Input = Vec<u8>;
    type Output = Vec<u8>;

    const CODEC: Codec<[u8], Vec<u8>, Vec<u8>> = Codec {
        digest: || 0,
        describe: || "a function of plain bytes".to_owned(),
        encode_args: |args, _| Ok(Body::Borrowed(args).into()),
        decode_args: |args| Ok(args.body),
        answer: |result, _| Answer::send(result.into()),
        decode_result: |result| Ok(result.body),
    };

    fn name(&self) -> &str {
        self
    }
}

impl<A, R> Sealed for Function<A, R> {}

impl<A, R> Procedure for Function<A, R>
where
    A: Serialize + DeserializeOwned + 'static,
    R: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    type Args = A;
    type Input = A;
    type Output = R;

    const CODEC: Codec<A, A, R> = Codec {
        digest: Self::digest,
        describe: Self::describe,
        encode_args: |args, max_bytes| codec::encode(args, max_bytes),
        decode_args: codec::decode,
        answer: |result, wants| match wants.action {
            Action::Create => Answer::keep(Object { value: Arc::new(result), fetch: fetch::<R> }),
            _ => answer_with(&result, wants),
        },
        decode_result: codec::decode,
    };

    fn name(&self) -> &str {
        self.name
    }
}

fn fetch<T: Serialize + 'static>(value: &dyn Any, wants: Wants) -> Answer {
    value
        .downcast_ref::<T>()
        .map_or_else(|| Answer::failed("the value has another type"), |value| answer_with(value, wants))
}

pub(crate) fn answer_with(result: &impl Serialize, wants: Wants) -> Answer {
    if wants.action == Action::OneWay {
        return Answer::empty();
    }
    match codec::encode(result, wants.max_bytes) {
        Ok(payload) => Answer::send(payload),
        Err(Unsendable::TooLarge { size }) => Answer::too_large(size, wants.max_bytes),
        Err(Unsendable::Unserializable(reason)) => Answer::failed(format!("its result cannot be serialized: {reason}")),
    }
}
