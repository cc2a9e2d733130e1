//! `dormouse serve`: opens the data folder, starts each part, and stops them.

mod anonymous;
mod lines;
mod listeners;
mod mqtt;
mod parts;
mod peers;
mod reload;
mod resident;
mod settings;
mod tables;
mod uplink;
mod volatile;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_signal::{Signal, Signals};
use dormouse_base::Memory;
use dormouse_bridge::{Admission, Network};
use dormouse_node::{Config, Node};
use dormouse_storage::{Folder, Limits};
use dormouse_uplink::RouteSettings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use smol::LocalExecutor;
use smol::future::FutureExt;
use smol::stream::StreamExt;

use self::anonymous::{Kind, warn_if_exposed};
use self::listeners::Planned;
use self::parts::Parts;
use self::reload::Reloading;
pub use self::settings::Args;

pub fn run(args: Args, command_line: &[OsString]) -> Result<()> {
    let args = args.with_config_file(command_line)?;
    let data_dir = args.data_dir()?;
    let in_folder = || format!("cannot use the data folder {data_dir:?}");
    let (listeners, routes) = (listeners::plan(&args)?, args.routes()?);
    ensure!(
        args.volatile || !volatile::is_in_ram(&data_dir).with_context(in_folder)?,
        "the data folder {data_dir:?} is in RAM, so a power cut would lose acknowledged records; \
         choose a folder on a disk with --data-dir, or give --volatile to accept that"
    );
    dormouse_uplink::check(&routes, &Memory::new(args.memory))?;
    peers::plan(&args, listeners[0].tls.is_some())?;
    lines::sources(&args)?;
    mqtt::plan(&args)?;
    args.protection.check_all_is_used()?;
    if args.check {
        println!("The settings are valid.");
        return Ok(());
    }
    // The memory budget limits connections. The usual 1,024 descriptors would do so sooner, and starve storage.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .context("cannot raise the limit on open files")?;

    resident::tune_heap(args.memory);
    let folder = Folder::create(&data_dir).with_context(in_folder)?;
    let executor = Rc::new(LocalExecutor::new());
    smol::block_on(executor.run(serve(args, listeners, routes, folder, &data_dir, &executor)))
}

async fn serve(
    args: Args,
    listeners: Vec<Planned>,
    routes: Vec<RouteSettings>,
    folder: Folder,
    data_dir: &Path,
    executor: &Rc<LocalExecutor<'static>>,
) -> Result<()> {
    let mut signals = Signals::new([Signal::Term, Signal::Int])?;
    let mut reloading = Reloading::new()?;
    reloading.listeners.extend(listeners.iter().filter_map(|planned| planned.tls.clone()));
    reloading.uplinks.extend(routes.iter().map(|route| route.security.clone()));
    let kafka = listeners.iter().map(Planned::bind).collect::<Result<Vec<_>>>()?;
    let devices = args.device_listen.0.map(|address| bind_for_devices(&args, address)).transpose()?;
    let (line_sources, mqtt) = (lines::sources(&args)?, mqtt::plan(&args)?);
    reloading.listeners.extend(mqtt.tls());
    let cluster = peers::plan(&args, listeners[0].tls.is_some())?;
    let config = Config {
        memory: Memory::new(args.memory),
        disk_bytes: args.disk.unwrap_or((folder.filesystem_bytes()? / 2).max(Limits::MIN_DISK_BYTES)),
        commit_interval: args.commit_interval,
        default_partitions: args.default_partitions.into(),
        gateway_name: args.gateway_name,
        mirrored: !routes.is_empty(),
        board: args.board_id.or_else(uplink::board_serial),
        ..cluster
    };
    let opened = async { Node::open(Arc::new(folder), config, executor).await.map(Some) };
    let opened = opened.or(async { Ok(signals.next().await.and(None)) }).await;
    let Some(node) = opened.with_context(|| format!("cannot open the data folder {data_dir:?}"))? else {
        return Ok(());
    };
    if node.is_serving() {
        log::info!("gateway {:?} keeps its data in {data_dir:?}", node.gateway_name());
    } else {
        log::info!("node {} keeps its data in {data_dir:?}, and looks for its cluster", node.id());
    }

    let mut parts = Parts::new(executor);
    if let Some(network) = &devices {
        log::info!("listening for devices on {}", network.local_addr());
    }
    let (bridge_node, bridge_executor) = (node.clone(), executor.clone());
    parts.start("the device listener failed", async move {
        Err(dormouse_bridge::serve(bridge_node, devices, args.tables.serial, &bridge_executor).await)
    });
    lines::start(&node, line_sources, executor, &mut parts)?;
    let mqtt = mqtt.start(&node, executor, &mut parts)?;
    uplink::start(&node, routes, args.status_interval.0, &mut parts).await;
    let _answering = [dormouse_status::answer(&node), node.answer_for_users(), crate::cluster::answer(&node)];
    let kafka = listeners::announce(&node, listeners, kafka).await?;
    let (server_node, server_executor, watched) = (node.clone(), executor.clone(), node.clone());
    parts.start("the Kafka listener failed", async move {
        Err(dormouse_server::serve(server_node, kafka, &server_executor).await)
    });
    parts.start("stopping, so that a restart can recover what was flushed", async move {
        Err(watched.failed().await)
    });

    parts.start("cannot wait for SIGHUP", reloading.run());
    parts.start("cannot release memory", resident::release_unused(node.clone(), args.memory));

    let signal = executor.spawn(async move {
        signals.next().await.transpose().context("cannot wait for signals")?;
        if let Some(mqtt) = mqtt {
            mqtt.save().await;
        }
        Ok(())
    });
    let outcome = signal.or(parts.first_failure()).await;
    let stopped = node.stop().await;
    outcome?;
    stopped?;
    log::info!("stopped");
    Ok(())
}

fn bind_for_devices(args: &Args, address: SocketAddr) -> Result<Network> {
    let admission = if args.allow_anonymous.allows(Kind::Devices, address) {
        warn_if_exposed("devices", address);
        Admission::Anyone
    } else {
        log::info!("devices need a key to send to {address}; `dormouse devices add` gives one");
        Admission::KeysOnly
    };
    Network::bind(address, admission).with_context(|| cannot_listen(address, "--device-listen"))
}

fn cannot_listen(address: SocketAddr, flag: &str) -> String {
    format!("cannot listen on {address}; choose another address with {flag}")
}
