"""librdkafka, through confluent-kafka-python. tests/peers/lifecycle.rs says what each action does."""

import signal
import sys
import threading

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic, OffsetSpec,
)

action, broker, topic, *protocol = sys.argv[1:]
settings = {"bootstrap.servers": broker}


def produce():
    producer, errors = Producer(settings), []
    for key, value in map(str.split, sys.stdin):
        producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error))
    producer.flush()
    assert not any(errors), errors


def consume():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    consumer = Consumer({**settings, "group.id": topic, **{"group.protocol": name for name in protocol}})
    consumer.subscribe([topic])
    while not stop.is_set():
        if (message := consumer.poll(0.2)) is not None:
            print(message.error() or message.value().decode(), flush=True)
    consumer.close()


def administer():
    def results(futures):
        return [future.result() for future in futures.values()]

    admin = AdminClient(settings)
    print("brokers", len(admin.describe_cluster().result().nodes))
    print("groups", *(group.group_id for group in admin.list_consumer_groups().result().valid))
    print("members", len(results(admin.describe_consumer_groups([topic]))[0].members))
    [committed] = results(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(topic)]))
    print("committed", sum(partition.offset for partition in committed.topic_partitions))
    ends = admin.list_offsets({TopicPartition(topic, index): OffsetSpec.latest() for index in range(4)})
    print("records", sum(end.offset for end in results(ends)))
    results(admin.delete_consumer_groups([topic]))
    results(admin.delete_topics([topic]))

    results(admin.create_topics([NewTopic("made", 2, config={"retention.ms": "1000000"})]))
    results(admin.create_partitions([NewPartitions("made", 3)]))
    change = ConfigEntry("retention.ms", "2000000", incremental_operation=AlterConfigOpType.SET)
    results(admin.incremental_alter_configs([ConfigResource("topic", "made", incremental_configs=[change])]))
    [described] = results(admin.describe_configs([ConfigResource("topic", "made")]))
    print("retention.ms", described["retention.ms"].value)


{"produce": produce, "consume": consume, "administer": administer}[action]()
