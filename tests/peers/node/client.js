// KafkaJS. tests/peers/lifecycle.rs says what each action does.

const { readFileSync } = require('node:fs')
const { ConfigResourceTypes, Kafka } = require('kafkajs')

const [action, broker, topic] = process.argv.slice(2)
// Its log would go to standard output.
const kafka = new Kafka({ brokers: [broker], logCreator: () => ({ log }) => console.error(log) })
const sum = partitions => partitions.reduce((total, { offset }) => total + Number(offset), 0)

const actions = {
  async produce() {
    const producer = kafka.producer()
    const lines = readFileSync(0, 'utf8').trim().split('\n').map(line => line.split('\t'))
    await producer.connect()
    await producer.send({ topic, messages: lines.map(([key, value]) => ({ key, value })) })
    await producer.disconnect()
  },

  async consume() {
    const consumer = kafka.consumer({ groupId: topic })
    process.on('SIGTERM', () => consumer.disconnect().then(() => process.exit()))
    await consumer.connect()
    await consumer.subscribe({ topics: [topic] })
    await consumer.run({ eachMessage: async ({ message }) => console.log(message.value.toString()) })
  },

  async administer() {
    const admin = kafka.admin()
    await admin.connect()
    console.log('brokers', (await admin.describeCluster()).brokers.length)
    console.log('groups', ...(await admin.listGroups()).groups.map(group => group.groupId))
    console.log('members', (await admin.describeGroups([topic])).groups[0].members.length)
    console.log('committed', sum((await admin.fetchOffsets({ groupId: topic }))[0].partitions))
    console.log('records', sum(await admin.fetchTopicOffsets(topic)))
    await admin.deleteGroups([topic])
    await admin.deleteTopics({ topics: [topic] })

    const made = { type: ConfigResourceTypes.TOPIC, name: 'made' }
    const retention = value => [{ name: 'retention.ms', value }]
    await admin.createTopics({ topics: [{ topic: 'made', numPartitions: 2, configEntries: retention('1000000') }] })
    await admin.createPartitions({ topicPartitions: [{ topic: 'made', count: 3 }] })
    await admin.alterConfigs({ resources: [{ ...made, configEntries: retention('2000000') }] })
    const { resources } = await admin.describeConfigs({ resources: [{ ...made, configNames: ['retention.ms'] }] })
    console.log('retention.ms', resources[0].configEntries[0].configValue)
    await admin.disconnect()
  },
}

actions[action]()
