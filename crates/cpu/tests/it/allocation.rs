//! A steady step takes nothing from the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anetrain_cpu::{AdamW, Arena, Gradients, Isa, Program};
use anetrain_graph::Activations;

use crate::harness::{Storage, pool};
use crate::transformer::{Batch, graph, parameters};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_steady_step_allocates_nothing() {
    for storage in [Storage::Trainable, Storage::Bf16] {
        let (mut params, batch) = (parameters(storage), Batch::new());
        let schema = params.schema().clone();
        let program = Program::new(graph(&params, Batch::TOKENS, Activations::Keep).into(), &schema);
        let (mut arena, mut gradients) = (Arena::default(), Gradients::new(&schema));
        let mut moments: Vec<_> =
            schema.iter().map(|(_, info)| [(); 2].map(|()| vec![0.0; info.elements()])).collect();
        let mut train = |step| {
            gradients.clear();
            program.run(&mut arena, &batch.feed(), &mut params, &mut gradients).unwrap();
            let grad_scale = gradients.sum_squares().sqrt().recip() as f32;
            let adamw =
                AdamW { lr: 1e-3, beta1: 0.9, beta2: 0.95, eps: 1e-8, weight_decay: 0.1, step, grad_scale };
            for (id, _) in schema.trainable() {
                let [m, v] = &mut moments[id.0];
                adamw.apply_parallel(params.f32_mut(id).unwrap(), gradients.get(id), m, v);
            }
        };
        // With one thread, this thread's count is the whole count.
        pool(Isa::current(), 1).install(|| {
            train(1);
            let before = ALLOCATIONS.get();
            train(2);
            assert_eq!(ALLOCATIONS.get(), before);
        });
    }
}
