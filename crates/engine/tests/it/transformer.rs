//! Transformers of awkward sizes give the reference's loss and gradients, with nothing stepped down.

use anetrain_ane::{Chip, Device, Profile};
use anetrain_engine::{Engine, Options, Place, Rung};
use anetrain_graph::Activations::{Keep, Recompute};
use anetrain_graph::{Builder, Data, Input, reference};

use crate::common::*;

const VARIANTS: [Net; 5] = [
    SMALL,
    Net { heads: 3, kv_heads: 3, head_dim: 64, width: 64, bias: true, ..SMALL },
    Net { head_norm: true, head_dim: 20, ..SMALL },
    Net { kv_heads: 1, head_norm: true, bias: true, ..SMALL },
    Net { lora: true, heads: 6, head_dim: 32, bias: true, head_norm: true, ..SMALL },
];

#[test]
fn every_variant_matches_on_every_placement() {
    let placements = [
        (Options::default(), Keep),
        (Options::default(), Recompute),
        (options(|o| o.rung = Rung::Matmul), Keep),
        (options(|o| o.weight_grads = Place::Host), Keep),
        (options(|o| o.norms = Place::Ane), Keep),
        (options(|o| (o.norms, o.weight_grads) = (Place::Ane, Place::Host)), Recompute),
    ];
    for net in VARIANTS {
        for (options, activations) in &placements {
            println!("{net:?} {options:?} {activations:?}");
            assert_eq!(net.check(simulator(&[]), options.clone(), (3, 21), *activations).1, "");
        }
    }
}

#[test]
fn every_chip_matches() {
    for chip in Chip::ALL {
        assert_eq!(
            VARIANTS[2]
                .check(Device::simulator(Profile::new(chip), Vec::new()), Options::default(), (1, 64), Keep)
                .1,
            ""
        );
    }
}

#[test]
fn long_lanes_are_tiled() {
    let net = Net { layers: 1, heads: 2, kv_heads: 1, head_dim: 8, width: 16, ffn: 16, classes: 20, ..SMALL };
    for shape in [(2, 600), (1, 1400)] {
        assert_eq!(net.check(simulator(&[]), Options::default(), shape, Keep).1, "");
    }
}

#[test]
fn a_head_wider_than_an_axis_is_tiled() {
    for lora in [false, true] {
        let net = Net { layers: 1, classes: 17_000, width: 8, lora, ..SMALL };
        assert_eq!(net.check(simulator(&[]), Options::default(), (1, 9), Keep).1, "");
    }
}

#[test]
fn a_product_wider_than_an_axis_is_tiled() {
    let net = Net { layers: 1, ffn: 16_500, width: 8, ..SMALL };
    assert_eq!(net.check(simulator(&[]), Options::default(), (1, 6), Keep).1, "");
}

#[test]
fn int8_projections_match() {
    for net in [Net { int8: true, ..SMALL }, Net { int8: true, bias: true, head_norm: true, ..SMALL }] {
        let mut engine = Engine::new(net.params(), Some(simulator(&[])), Options::default());
        let b = Builder::new(engine.params().schema());
        b.output("x", net.layers(&b, 2, 30, None));
        let program_texts = |engine: &mut Engine| {
            let id = engine.load(b.finish()).unwrap();
            engine.plan(id).programs().iter().map(|program| program.text.clone()).collect::<String>()
        };
        assert!(program_texts(&mut engine).contains("= quantize("));
        // Some products round to the neighbouring whole number in fp16.
        assert_eq!(check(&mut engine, b.finish(), &net.batch(2, 30, 5).feed(), 0.06), []);
    }
}

#[test]
fn decoding_through_caches_equals_one_pass() {
    for (net, options) in [
        (VARIANTS[0], Options::default()),
        (VARIANTS[4], Options::default()),
        (VARIANTS[2], options(|o| o.rung = Rung::Matmul)),
    ] {
        let mut engine = Engine::new(net.params(), Some(simulator(&[])), options);
        let (ids, positions) = (net.batch(1, 12, 3).ids, Vec::from_iter(0..12));
        let b = Builder::new(engine.params().schema());
        b.output("x", net.layers(&b, 1, 12, None));
        let whole = reference::evaluate(
            &b.finish(),
            engine.params(),
            &[("ids", Input::Index(&ids)), ("positions", Input::Index(&positions))],
        );

        let (lasting, shape) = (engine.params().schema().iter().len(), [100, net.kv_heads * net.head_dim]);
        for name in (0..net.layers)
            .flat_map(|layer| ["keys", "values"].map(|name| format!("{layer}.attention.cache.{name}")))
        {
            engine.add_param(&name, &shape, Data::F32(vec![0.0; shape[0] * shape[1]]));
        }
        let [prefill, decode] = [9, 1].map(|tokens| {
            let b = Builder::new(engine.params().schema());
            b.output("x", net.layers(&b, 1, tokens, Some(b.indices("slots", &[1, tokens]))));
            engine.load(b.finish()).unwrap()
        });
        for (graph, span) in [(prefill, 0..9), (decode, 9..10), (decode, 10..11), (decode, 11..12)] {
            let at = Input::Index(&positions[span.clone()]);
            let found = engine
                .run(graph, &[("ids", Input::Index(&ids[span.clone()])), ("positions", at), ("slots", at)])
                .unwrap();
            assert_close(
                "x",
                found.get("x"),
                &whole.output("x")[span.start * net.width..span.end * net.width],
                0.01,
            );
        }
        assert_eq!(engine.take_notices(), []);

        engine.truncate_params(lasting);
        assert!(engine.run(decode, &[]).is_err());
        assert_eq!(engine.device().unwrap().counters().live_surfaces, 0);
    }
}
