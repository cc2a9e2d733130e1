//! Who may steer the uplink.

use dormouse_harness::Port;
use dormouse_node::{Config, Node, Question};
use dormouse_storage::SimDisk;
use dormouse_uplink::{Action, ORDER_SUBJECT, Order, Uplink};
use serde_json::json;
use smol::LocalExecutor;

#[test]
fn orders_are_taken_only_from_administrators() {
    let (executor, dead_centre) = (LocalExecutor::new(), Port::reserve());
    smol::block_on(executor.run(async {
        let config = Config { mirrored: true, ..Config::default() };
        let node = Node::open(SimDisk::new(1).mount(), config, &executor).await.unwrap();
        node.topic_or_create("readings").await.unwrap();
        let route = serde_json::from_value(json!({"upstream": dead_centre.address().to_string()})).unwrap();
        let _uplink = executor.spawn(Uplink::open(node.clone(), vec![route]).await.unwrap().run());
        let order = Order { route: None, topic: None, partition: None, action: Action::Release };
        let ask = |may_change| {
            node.ask(ORDER_SUBJECT, Question { body: serde_json::to_vec(&order).unwrap(), may_change })
        };
        assert!(ask(false).await.unwrap().unwrap_err().contains("administrator"));
        ask(true).await.unwrap().unwrap();
    }));
}
