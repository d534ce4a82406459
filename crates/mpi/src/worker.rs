//! The one thread that calls MPI, so that gradients travel while the backward pass goes on.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use crate::ffi::Mpi;
use crate::launcher::{self, TIMEOUT_VARIABLE};
use crate::{Error, Result};

/// Work for the thread. It gives the library back unless it has finalised it.
type Job = Box<dyn FnOnce(Mpi) -> Option<Mpi> + Send>;

/// Runs jobs in the order in which they were submitted.
pub struct Worker {
    jobs: Sender<Job>,
    patience: Duration,
}

/// The result of a job, once it comes.
pub struct Pending<T> {
    result: Receiver<Result<T>>,
    patience: Duration,
}

impl Worker {
    /// Loads and initialises MPI, and gives this process's rank and the number of ranks.
    pub fn start() -> Result<(Self, (usize, usize))> {
        let (jobs, queue) = channel::<Job>();
        let worker = Self { jobs, patience: launcher::patience()? };
        let (reply, started) = worker.pending();
        let serve = move || match Mpi::start(&launcher::libraries()) {
            Ok(mpi) => {
                drop(reply.send(mpi.place()));
                queue.into_iter().try_fold(mpi, |mpi, job| job(mpi));
            }
            Err(error) => drop(reply.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("mpi".into()).stack_size(8 << 20).spawn(serve);
        thread.map_err(|error| Error(format!("cannot start a thread for MPI: {error}")))?;
        Ok((worker, started.wait()?))
    }

    /// Runs a collective operation on `data` once all ranks have come to it, and then gives `data` back.
    pub fn submit<T: Send + 'static>(
        &self,
        mut data: Vec<T>,
        collective: fn(&Mpi, &mut [T]) -> Result<()>,
    ) -> Pending<Vec<T>> {
        let (reply, pending) = self.pending();
        self.send(Box::new(move |mpi| {
            let done = mpi.meet().and_then(|()| collective(&mpi, &mut data));
            // After a failure the ranks are out of step, so no further call could be trusted.
            let mpi = done.is_ok().then_some(mpi);
            drop(reply.send(done.map(|()| data)));
            mpi
        }));
        pending
    }

    pub fn finalize(self) -> Result<()> {
        let (reply, pending) = self.pending();
        self.send(Box::new(move |mpi| {
            drop(reply.send(mpi.meet().and_then(|()| mpi.finalize())));
            None
        }));
        pending.wait()
    }

    fn pending<T>(&self) -> (Sender<Result<T>>, Pending<T>) {
        let (reply, result) = channel();
        (reply, Pending { result, patience: self.patience })
    }

    /// If the thread has ended, the job is dropped with its sender, and waiting for it says so.
    fn send(&self, job: Job) {
        drop(self.jobs.send(job));
    }
}

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        self.result.recv_timeout(self.patience).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error(format!(
                "another rank has not answered for {} s ({TIMEOUT_VARIABLE} sets this limit)",
                self.patience.as_secs()
            )),
            RecvTimeoutError::Disconnected => Error("an earlier MPI call failed".into()),
        })?
    }
}
