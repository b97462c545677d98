//! An interpreter for the few PTX instructions that the examples use, so that their kernels'
//! arithmetic and bounds are checked without a GPU. `ptxas` checks their syntax and types.

use std::collections::HashMap;

use crate::abi::{ILLEGAL_ADDRESS, NOT_SUPPORTED, Outcome};
use crate::world::World;

/// The first slots. The parameters follow, and then registers, constants and labels.
const SPECIAL: [&str; 3] = ["%ctaid.x", "%ntid.x", "%tid.x"];

#[derive(Clone)]
pub struct Kernel {
    pub name: String,
    pub parameter_sizes: Vec<usize>,
    instructions: Vec<Instruction>,
    /// Every operand is a slot; these are their values when a thread starts.
    slots: Vec<u64>,
}

#[derive(Clone)]
struct Instruction {
    guard: Option<usize>,
    opcode: String,
    operands: [usize; 4],
}

pub fn parse(source: &str) -> Option<Vec<Kernel>> {
    let lines: Vec<&str> = source.lines().filter_map(|line| line.split("//").next()).collect();
    let kernels: Option<Vec<_>> = lines.join("\n").split(".entry").skip(1).map(kernel).collect();
    kernels.filter(|kernels| !kernels.is_empty())
}

fn kernel(text: &str) -> Option<Kernel> {
    let (name, text) = text.split_once('(')?;
    let (parameters, text) = text.split_once(')')?;
    let body = text.split_once('{')?.1.split_once('}')?.0;

    let mut names: HashMap<&str, usize> = SPECIAL.into_iter().zip(0..).collect();
    let mut parameter_sizes = Vec::new();
    for parameter in parameters.split(',') {
        let [_, kind, name] = parameter.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        parameter_sizes.push(if kind.ends_with("64") { 8 } else { 4 });
        names.insert(name, names.len());
    }
    let mut slot = |name| {
        let next = names.len();
        *names.entry(name).or_insert(next)
    };

    let (mut instructions, mut labels) = (Vec::new(), Vec::new());
    for mut statement in body.split(';').map(str::trim) {
        if let Some((label, rest)) = statement.split_once(':') {
            labels.push((slot(label), instructions.len()));
            statement = rest;
        }
        let is_separator = |c: char| c.is_whitespace() || ",[]".contains(c);
        let mut words = statement.split(is_separator).filter(|word| !word.is_empty()).peekable();
        let guard = words.next_if(|word| word.starts_with('@')).map(|word| slot(&word[1..]));
        if let Some(opcode) = words.next().filter(|opcode| *opcode != ".reg") {
            let operands = [(); 4].map(|()| words.next().map_or(0, &mut slot));
            instructions.push(Instruction { guard, opcode: opcode.into(), operands });
        }
    }

    // A register that is read before it is written gives a NaN or a wild address.
    let mut slots = vec![u64::MAX; names.len()];
    for (name, index) in names {
        let float_bits = name.strip_prefix("0f").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        slots[index] = float_bits.or(name.parse().ok()).unwrap_or(u64::MAX);
    }
    labels.into_iter().for_each(|(label, target)| slots[label] = target as u64);
    Some(Kernel { name: name.trim().into(), parameter_sizes, instructions, slots })
}

impl Kernel {
    /// Runs every thread in turn, and returns how many instructions that took.
    pub fn run(
        &self,
        blocks: u32,
        threads: u32,
        arguments: &[u64],
        world: &mut World,
    ) -> Outcome<u64> {
        let mut executed = 0;
        for (block, thread) in (0..blocks).flat_map(|b| (0..threads).map(move |t| (b, t))) {
            let mut slots = self.slots.clone();
            slots[..SPECIAL.len()].copy_from_slice(&[block, threads, thread].map(u64::from));
            slots[SPECIAL.len()..][..arguments.len()].copy_from_slice(arguments);
            executed += self.run_thread(&mut slots, world)?;
        }
        Ok(executed)
    }

    fn run_thread(&self, slots: &mut [u64], world: &mut World) -> Outcome<u64> {
        let (mut next, mut executed) = (0, 0);
        while let Some(Instruction { guard, opcode, operands }) = self.instructions.get(next) {
            (next, executed) = (next + 1, executed + 1);
            let [first, a, b, c] = operands.map(|operand| slots[operand]);
            match opcode.as_str() {
                _ if guard.is_some_and(|predicate| slots[predicate] == 0) => {}
                "ret" => break,
                "bra" => next = first as usize,
                "st.global.f32" => *word(world, first)? = (a as u32).to_le_bytes(),
                "ld.global.f32" => slots[operands[0]] = u32::from_le_bytes(*word(world, a)?).into(),
                opcode => slots[operands[0]] = compute(opcode, a, b, c).ok_or(NOT_SUPPORTED)?,
            }
        }
        Ok(executed)
    }
}

fn word(world: &mut World, address: u64) -> Outcome<&mut [u8; 4]> {
    let bytes = world.bytes(address, 4).filter(|_| address.is_multiple_of(4));
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or(ILLEGAL_ADDRESS)
}

fn compute(opcode: &str, a: u64, b: u64, c: u64) -> Option<u64> {
    let [i, j, k] = [a, b, c].map(|bits| bits as u32);
    let [x, y, z] = [i, j, k].map(f32::from_bits);
    let narrow = match opcode {
        "ld.param.u64" | "cvta.to.global.u64" => return Some(a),
        "mad.wide.u32" => return Some((u64::from(i) * u64::from(j)).wrapping_add(c)),
        "ld.param.u32" | "ld.param.f32" | "mov.u32" | "mov.f32" => i,
        "add.u32" => i.wrapping_add(j),
        "mul.lo.u32" => i.wrapping_mul(j),
        "mad.lo.u32" => i.wrapping_mul(j).wrapping_add(k),
        "div.u32" => i.checked_div(j)?,
        "rem.u32" => i.checked_rem(j)?,
        "setp.ge.u32" => (i >= j).into(),
        "setp.lt.u32" => (i < j).into(),
        "setp.le.f32" => (x <= y).into(),
        "add.f32" => (x + y).to_bits(),
        "max.f32" => x.max(y).to_bits(),
        "fma.rn.f32" => x.mul_add(y, z).to_bits(),
        _ => return None,
    };
    Some(narrow.into())
}
