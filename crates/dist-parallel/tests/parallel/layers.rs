//! Dropout, first values, and reading weights.

use std::collections::HashMap;
use std::sync::Mutex;

use candle_core::{DType, Device, Result, Shape, Tensor};
use dist_ddp::Options;
use dist_ddp::candle::{Ddp, seeded};
use dist_nn::var_builder::SimpleBackend;
use dist_nn::{Init, VarBuilder, VarMap};
use dist_parallel::{Heads, SafetensorsFiles, TensorGroup};

use crate::model::simulate;

#[test]
fn dropout_agrees_where_a_tensor_is_whole_and_differs_where_it_is_split() {
    let masks = simulate(4, |comm| {
        let build =
            |vb: VarBuilder, units: &dist_ddp::candle::Units| vb.get(1, "weight").map(|_| TensorGroup::of(units));
        let (_ddp, group) = Ddp::build(&comm, seeded(0, DType::F32), Options::default().tensor(2), build).unwrap();
        let ones = Tensor::ones(100, DType::F32, &Device::Cpu).unwrap();
        let masks = [group.dropout(&ones, 0.5), dist_nn::ops::dropout(&ones, 0.5), group.dropout(&ones, 0.5)];
        masks.map(|mask| mask.unwrap().to_vec1::<f32>().unwrap())
    });
    assert!(masks[0][1] == masks[1][1] && masks[2][1] == masks[3][1] && masks[0][1] != masks[2][1]);
    let split = Vec::from_iter(masks.iter().flat_map(|masks| [&masks[0], &masks[2]]));
    assert!((0..8).all(|at| !split[..at].contains(&split[at])));
}

#[test]
fn what_several_ranks_hold_starts_equal_though_each_draws_its_own() {
    simulate(4, |comm| {
        let varmap = VarMap::new();
        let source = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
        let (mut ddp, keys) = Ddp::build(&comm, source, Options::default().tensor(2).pipeline(2), |vb, units| {
            (0..2).try_for_each(|stage| {
                units.stage(stage).wrap(vb.pp("tied"), |vb| dist_nn::linear(3, 3, vb)).map(drop)
            })?;
            let group = TensorGroup::of(units);
            Ok((Heads::new(&group, 3, 1, 2)?.keys(4, false, vb.pp("k"))?, group))
        })
        .unwrap();
        ddp.check_replicas().unwrap();
        let own = Tensor::eye(4, DType::F32, &Device::Cpu).and_then(|it| it.apply(&keys.0)).unwrap();
        let both =
            keys.1.gather(&own.flatten_all().unwrap().unsqueeze(0).unwrap(), 0).unwrap().to_vec2::<f32>().unwrap();
        assert!(both[0] == both[1] && both[0].iter().all(|value| *value != 0.0));
    });
}

/// Notes the shape of each tensor that its source gives.
struct Spy<'a>(VarBuilder<'a>, &'a Mutex<Vec<Vec<usize>>>);

impl SimpleBackend for Spy<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        self.0
            .get_with_hints_dtype(shape, name, init, dtype)
            .inspect(|it| self.1.lock().unwrap().push(it.dims().to_vec()))
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        self.0.get_unchecked(name)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

#[test]
fn each_rank_reads_only_its_part_of_its_stage() {
    let (file, whole) = (
        tempfile::NamedTempFile::new().unwrap(),
        Tensor::arange(0f32, 60.0, &Device::Cpu).unwrap().reshape((3, 5, 4)).unwrap(),
    );
    candle_core::safetensors::save(&HashMap::from(["0.w", "1.w"].map(|name| (name, whole.clone()))), file.path())
        .unwrap();
    let read = simulate(4, |comm| {
        let (read, files) = (Mutex::default(), SafetensorsFiles::open([file.path()]).unwrap());
        let source = VarBuilder::from_backend(Box::new(Spy(files.source(DType::F32), &read)), DType::F32, Device::Cpu);
        let (mut ddp, ()) = Ddp::build(&comm, source, Options::default().tensor(2).pipeline(2), |vb, units| {
            (0..2).try_for_each(|stage| {
                let group = TensorGroup::of(units);
                units.stage(stage).wrap(vb.pp(stage), move |vb| group.parts(vb, stage).get((3, 5, 4), "w")).map(drop)
            })
        })
        .unwrap();
        assert!(
            ddp.weights().unwrap().values().all(|it| it.to_vec3::<f32>().unwrap() == whole.to_vec3::<f32>().unwrap())
        );
        read.into_inner().unwrap().concat()
    });
    assert_eq!(read, [[2, 5, 4], [1, 5, 4], [3, 3, 4], [3, 2, 4]]);
}
