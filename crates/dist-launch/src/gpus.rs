//! How many NVIDIA GPUs the ranks of this node will see, found without loading CUDA.

use dist_core::config::Variables;

/// The driver's devices `/dev/nvidiaN`, or those that `CUDA_VISIBLE_DEVICES` lists.
pub(crate) fn count() -> usize {
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let devices = files.filter(|file| file.file_name().to_str().is_some_and(is_gpu)).count();
    visible(devices, Variables::of_process().value("CUDA_VISIBLE_DEVICES").ok().flatten().as_deref())
}

/// CUDA reads the list up to its first entry that is neither a device's number nor a device's id.
fn visible(devices: usize, list: Option<&str>) -> usize {
    let is_id = |entry: &str| devices > 0 && (entry.starts_with("GPU-") || entry.starts_with("MIG-"));
    let is_device = |entry: &&str| entry.parse().is_ok_and(|number: usize| number < devices) || is_id(entry);
    list.map_or(devices, |list| list.split(',').map(str::trim).take_while(is_device).count())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_list_of_visible_devices_ends_at_its_first_wrong_entry() {
        let lists = [None, Some(""), Some("-1"), Some("2, 0"), Some("0,4,1"), Some("GPU-ab,MIG-cd")];
        assert_eq!(lists.map(|list| super::visible(4, list)), [4, 0, 0, 2, 1, 2]);
    }
}
