//! Hosts on one machine: namespaces joined by a switch, with no way out. Making them needs root and `ip`.
//!
//! Each namespace belongs to a process that ends with its parent, so nothing is left behind however a test ends.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Hosts named `host0`, `host1` and so on. Host N has `eth0`, with the addresses `10.77.0.N+1` and `fd77::N+1`, and an
/// `/etc/hosts` of its own that gives every host's IPv4 address.
pub struct Network {
    hosts: Vec<Host>,
    switch: Host,
    /// What stops the relay of [`delay`](Self::delay) when it is dropped.
    delay: Option<Box<dyn Send + Sync>>,
}

impl Network {
    /// Makes up to 254 hosts.
    ///
    /// # Panics
    ///
    /// If the namespaces cannot be made.
    pub fn new(count: usize) -> Self {
        let switch = Host::new("switch");
        switch.run("ip link add switch type bridge && ip link set switch up");
        let names: String = (0..count).map(|index| format!("{} host{index}\n", Self::ipv4(index))).collect();
        let hosts = (0..count).map(|index| {
            let host = Host::new(&format!("host{index}"));
            let (port, pid) = (format!("port{index}"), host.keeper.id());
            switch.run(&format!(
                "ip link add {port} type veth peer eth0 netns {pid} && ip link set {port} master switch up"
            ));
            let (ipv4, ipv6) = (Self::ipv4(index), Self::ipv6(index));
            host.run(&format!(
                "ip addr add {ipv4}/24 dev eth0 && ip addr add {ipv6}/64 dev eth0 nodad && ip link set eth0 up"
            ));
            host.set_names(&names);
            host
        });
        let hosts: Vec<Host> = hosts.collect();
        // The kernel may take a second to notice a new link, and drops packets until then.
        switch.run(&format!(
            "for try in $(seq 500); do [ $(bridge link | grep -c forwarding) = {count} ] && exit; sleep 0.01; done; false"
        ));
        Self { hosts, switch, delay: None }
    }

    /// The host with this index.
    pub fn host(&self, index: usize) -> &Host {
        &self.hosts[index]
    }

    /// The IPv4 address of the host with this index.
    pub fn ipv4(index: usize) -> String {
        format!("10.77.0.{}", index + 1)
    }

    /// The IPv6 address of the host with this index.
    pub fn ipv6(index: usize) -> String {
        format!("fd77::{}", index + 1)
    }

    /// Limits what each host sends and what it receives to `rate`, as `tc` spells it: `1gbit`, `200mbit`.
    pub fn shape(&self, rate: &str) {
        let limit =
            |device: &str| format!("tc qdisc replace dev {device} root tbf rate {rate} burst 256kb latency 20ms");
        for (index, host) in self.hosts.iter().enumerate() {
            host.run(&limit("eth0"));
            self.switch.run(&limit(&format!("port{index}")));
        }
    }

    /// Adds `round_trip` to the way between any two hosts, over IPv4. It can be done once, and needs `/dev/net/tun`.
    #[cfg(target_os = "linux")]
    pub fn delay(&mut self, round_trip: std::time::Duration) {
        self.delay = Some(Box::new(crate::delay::Delay::start(self.switch.keeper.id(), "delay", round_trip / 2)));
        // The switch becomes a router, which passes each packet through the device once.
        self.switch.run(
            "set -e; ip addr add 10.77.1.1/16 dev switch; ip link set delay txqueuelen 10000 up
             ip rule add iif switch table 7; ip route add default dev delay table 7
             cd /proc/sys/net/ipv4; echo 1 > ip_forward; for file in conf/*/rp_filter; do echo 0 > $file; done",
        );
        for host in &self.hosts {
            host.run("ip route replace 10.77.0.0/24 via 10.77.1.1 dev eth0 onlink");
        }
    }

    /// Drops every packet to and from a host in silence: it sees its link stay up.
    pub fn cut(&self, index: usize) {
        self.switch.run(&format!("ip link set port{index} nomaster"));
    }

    /// Undoes [`cut`](Self::cut).
    pub fn heal(&self, index: usize) {
        self.switch.run(&format!("ip link set port{index} master switch"));
    }
}

/// A network namespace with its own host name, mounts and `/etc/hosts`.
pub struct Host {
    keeper: Child,
}

impl Host {
    fn new(name: &str) -> Self {
        let script = format!(
            "set -e; hostname {name}; ip link set lo up; mount -t tmpfs none /run
             echo 'nameserver 127.0.0.1' > /run/resolv.conf; touch /run/hosts; mount --bind /run/hosts /etc/hosts
             if [ -e /etc/resolv.conf ]; then mount --bind /run/resolv.conf /etc/resolv.conf; fi
             echo ready; exec cat"
        );
        let mut keeper = Command::new("unshare");
        keeper.args(["--net", "--uts", "--mount", "--propagation", "private", "sh", "-c", &script]);
        let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("`unshare` is installed");
        let mut answer = String::new();
        BufReader::new(keeper.stdout.take().expect("it is piped")).read_line(&mut answer).expect("a pipe can be read");
        let host = Self { keeper };
        assert_eq!(answer, "ready\n", "making a network namespace needs root and iproute2");
        host
    }

    /// The words that run the rest of a command line on this host, as the same process and in the same folder.
    pub fn prefix(&self) -> Vec<String> {
        let folder = std::env::current_dir().expect("the current folder exists");
        let (pid, folder) = (self.keeper.id().to_string(), folder.to_string_lossy());
        ["nsenter", "--net", "--uts", "--mount", "--target", &pid, "env", "-C", &folder].map(str::to_owned).into()
    }

    /// A command that runs `program` on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let prefix = self.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    /// Runs a shell script on this host, and gives what it printed.
    ///
    /// # Panics
    ///
    /// If the script fails.
    pub fn run(&self, script: &str) -> String {
        let output = self.command("sh").args(["-c", script]).output().expect("`nsenter` is installed");
        assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Replaces the lines of this host's `/etc/hosts`, but for `localhost`. Running programs see the change.
    pub fn set_names(&self, lines: &str) {
        self.run(&format!("printf '127.0.0.1 localhost\n::1 localhost\n{lines}\n' > /run/hosts"));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This closes the keeper's input first, which ends it.
        let _ = self.keeper.wait();
    }
}
