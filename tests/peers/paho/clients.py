"""A controller and a lamp, on Paho's Python client. It prints what each receives.

Usage: clients.py PORT VERSION
"""

import queue
import sys

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

PORT, IS_V5 = int(sys.argv[1]), sys.argv[2] == "5"
PATIENCE = 60


def properties(packet, **values):
    if not IS_V5:
        return None
    made = Properties(packet)
    for name, value in values.items():
        setattr(made, name, value)
    return made


class Client:
    """It has a persistent session."""

    def __init__(self, name, will=None):
        self.name, self.events = name, queue.Queue()
        options = {"protocol": mqtt.MQTTv5} if IS_V5 else {"clean_session": False}
        if hasattr(mqtt, "CallbackAPIVersion"):
            options["callback_api_version"] = mqtt.CallbackAPIVersion.VERSION1
        self.paho = mqtt.Client(client_id=name, **options)
        self.paho.on_connect = lambda _, __, flags, *rest: self.events.put(flags["session present"])
        self.paho.on_subscribe = lambda *_: self.events.put("subscribed")
        self.paho.on_message = lambda _, __, message: self.events.put(message)
        if will:
            self.paho.will_set(will, "Offline", qos=1)
        lasting = properties(PacketTypes.CONNECT, SessionExpiryInterval=600)
        self.paho.connect("127.0.0.1", PORT, **({"clean_start": False, "properties": lasting} if IS_V5 else {}))
        print(name, "resumed" if self.next() else "is new")

    def until(self, is_done):
        """It has no thread, so that it never reconnects by itself."""
        for _ in range(PATIENCE * 10):
            if is_done():
                return
            assert self.paho.loop(0.1) == mqtt.MQTT_ERR_SUCCESS
        raise TimeoutError(self.name)

    def next(self):
        self.until(self.events.qsize)
        return self.events.get()

    def subscribe(self, topic):
        self.paho.subscribe(topic, 2, properties=properties(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=7))
        assert self.next() == "subscribed"

    def publish(self, topic, payload, qos, retain=False):
        tagged = properties(PacketTypes.PUBLISH, UserProperty=("from", self.name))
        self.until(self.paho.publish(topic, payload, qos, retain, tagged).is_published)

    def show(self):
        message = self.next()
        if IS_V5:
            assert message.properties.SubscriptionIdentifier == [7]
            assert message.payload == b"Offline" or message.properties.UserProperty[0][0] == "from"
        print(self.name, "got", message.topic, message.payload.decode(), message.qos, int(message.retain))


lamp = Client("lamp")
lamp.subscribe("cmnd/lamp/#")
lamp.publish("stat/lamp", "OFF", 1, retain=True)
lamp.paho.disconnect()

controller = Client("controller")
controller.subscribe("stat/+")
controller.show()
controller.publish("cmnd/lamp/POWER", "ON", 2)

lamp = Client("lamp", will="stat/lamp")
lamp.show()
lamp.publish("stat/lamp", '{"POWER":"ON"}', 2)
controller.show()
lamp.paho.socket().close()
controller.show()
