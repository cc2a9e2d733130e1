// Sarama drives a broker with the sarama client. tests/peers/lifecycle.rs says what each action does.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/IBM/sarama"
)

var action, brokers, topic = os.Args[1], os.Args[2:3], os.Args[3]

func main() {
	map[string]func(){"produce": produce, "consume": consume, "administer": administer}[action]()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func produce() {
	var messages []*sarama.ProducerMessage
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		key, value, _ := strings.Cut(lines.Text(), "\t")
		message := sarama.ProducerMessage{Topic: topic, Key: sarama.StringEncoder(key), Value: sarama.StringEncoder(value)}
		messages = append(messages, &message)
	}
	check(must(sarama.NewSyncProducer(brokers, nil)).SendMessages(messages))
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(string(message.Value))
		session.MarkMessage(message, "")
	}
	return nil
}

func consume() {
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	group := must(sarama.NewConsumerGroup(brokers, topic, nil))
	// It returns at each rebalance, and when the broker is away.
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{topic}, printer{}); err != nil {
			log.Print(err)
			time.Sleep(time.Second)
		}
	}
	check(group.Close())
}

func administer() {
	client := must(sarama.NewClient(brokers, nil))
	admin := must(sarama.NewClusterAdminFromClient(client))
	nodes, _, err := admin.DescribeCluster()
	check(err)
	fmt.Println("brokers", len(nodes))
	for group := range must(admin.ListConsumerGroups()) {
		fmt.Println("groups", group)
	}
	fmt.Println("members", len(must(admin.DescribeConsumerGroups([]string{topic}))[0].Members))
	var committed, records int64
	for partition, block := range must(admin.ListConsumerGroupOffsets(topic, nil)).Blocks[topic] {
		committed += block.Offset
		records += must(client.GetOffset(topic, partition, sarama.OffsetNewest))
	}
	fmt.Printf("committed %d\nrecords %d\n", committed, records)
	check(admin.DeleteConsumerGroup(topic))
	check(admin.DeleteTopic(topic))

	retention := func(value string) map[string]*string { return map[string]*string{"retention.ms": &value} }
	made := sarama.TopicDetail{NumPartitions: 2, ReplicationFactor: 1, ConfigEntries: retention("1000000")}
	check(admin.CreateTopic("made", &made, false))
	check(admin.CreatePartitions("made", 3, nil, false))
	check(admin.AlterConfig(sarama.TopicResource, "made", retention("2000000"), false))
	fmt.Println("retention.ms", *must(admin.ListTopics())["made"].ConfigEntries["retention.ms"])
}
