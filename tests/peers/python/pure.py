"""kafka-python. tests/peers/lifecycle.rs says what each action does."""

import signal
import sys
import threading

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec

action, broker, topic = sys.argv[1:]


def produce():
    producer = KafkaProducer(bootstrap_servers=broker)
    for sent in [producer.send(topic, value, key) for key, value in map(bytes.split, sys.stdin.buffer)]:
        sent.get()
    producer.close()


def consume():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    consumer = KafkaConsumer(topic, bootstrap_servers=broker, group_id=topic)
    # If it joins before it knows them, it joins again, and drops that assignment should a poll end meanwhile.
    consumer.partitions_for_topic(topic)
    while not stop.is_set():
        for records in consumer.poll(200).values():
            print(*(record.value.decode() for record in records), sep="\n", flush=True)
    consumer.close()


def administer():
    admin = KafkaAdminClient(bootstrap_servers=broker)
    print("brokers", len(admin.describe_cluster()["brokers"]))
    print("groups", *(group["group_id"] for group in admin.list_groups()))
    print("members", len(admin.describe_groups([topic])[topic]["members"]))
    print("committed", sum(each.offset for each in admin.list_group_offsets(topic)[topic].values()))
    ends = admin.list_partition_offsets({TopicPartition(topic, index): OffsetSpec.LATEST for index in range(4)})
    print("records", sum(end.offset for end in ends.values()))
    admin.delete_groups([topic])
    admin.delete_topics([topic])

    admin.create_topics({"made": {"num_partitions": 2, "configs": {"retention.ms": "1000000"}}})
    admin.create_partitions({"made": 3})
    admin.alter_configs([ConfigResource("topic", "made", {"retention.ms": "2000000"})])
    described = admin.describe_configs([ConfigResource("topic", "made")])
    print("retention.ms", described["topic"]["made"]["retention.ms"]["value"])
    admin.close()


{"produce": produce, "consume": consume, "administer": administer}[action]()
