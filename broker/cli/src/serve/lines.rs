//! Starts the sources of lines.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use dormouse_bridge::lines::{Settings, serve_listener, serve_port};
use dormouse_net::Listener;
use dormouse_node::Node;
use smol::LocalExecutor;

use super::Args;
use super::anonymous::{Kind, warn_if_exposed};
use super::parts::Parts;
use super::settings::listen_address;

/// Each `[[lines]]` table, checked, with its address if it listens.
pub fn sources(args: &Args) -> Result<Vec<(Settings, Option<SocketAddr>)>> {
    let check = |settings: &Settings| {
        settings.check().map_err(|fault| anyhow!(fault))?;
        let address = settings.listen.as_deref().map(listen_address).transpose()?;
        ensure!(
            address.is_none_or(|address| args.allow_anonymous.allows(Kind::Lines, address)),
            "lines carry no password, so anyone who can reach it could write to its topic; \
             listen on 127.0.0.1, or give --allow-anonymous lines if that network is trusted"
        );
        Ok((settings.clone(), address))
    };
    (args.tables.lines.iter().zip(1..))
        .map(|(settings, number)| {
            check(settings).with_context(|| format!("[[lines]] number {number} is wrong"))
        })
        .collect()
}

pub fn start(
    node: &Node,
    sources: Vec<(Settings, Option<SocketAddr>)>,
    executor: &Rc<LocalExecutor<'static>>,
    parts: &mut Parts,
) -> Result<()> {
    for (settings, address) in sources {
        let bind = |address| {
            Listener::bind(address).with_context(|| format!("cannot listen for lines on {address}"))
        };
        let (listener, node, executor) = (address.map(bind).transpose()?, node.clone(), executor.clone());
        if let Some(address) = listener.as_ref().map(Listener::local_addr) {
            warn_if_exposed("senders of lines", address);
            log::info!("listening for lines on {address}");
        }
        parts.start("a listener for lines failed", async move {
            if let Some(listener) = listener {
                return Err(serve_listener(node, settings, listener, &executor).await);
            }
            let port = settings.port().expect("it was checked");
            serve_port(node, settings, port).await;
            std::future::pending::<Result<Infallible, _>>().await
        });
    }
    Ok(())
}
