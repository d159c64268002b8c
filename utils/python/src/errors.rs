//! Our errors as Python's exceptions.

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult, create_exception};

create_exception!(
    cudnn_samples,
    CudnnError,
    PyRuntimeError,
    "cuDNN or the GPU failed, or cannot be used."
);
create_exception!(
    cudnn_samples,
    NoPlanError,
    CudnnError,
    "There is no plan. The message has the reasons."
);

pub fn invalid(message: impl Into<String>) -> PyErr {
    PyValueError::new_err(message.into())
}

pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T, E: Into<cudnn::Error>> Raise<T> for Result<T, E> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| match error.into() {
            cudnn::Error::Invalid(message) => invalid(message),
            cudnn::Error::File(error) => PyOSError::new_err(error.to_string()),
            error if error.is_not_supported() => NoPlanError::new_err(error.to_string()),
            error => CudnnError::new_err(error.to_string()),
        })
    }
}
