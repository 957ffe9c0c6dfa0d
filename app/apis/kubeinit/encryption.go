package kubeinit

// EncryptionFlag is the API server's flag that names its keys for encryption at rest.
const EncryptionFlag = "encryption-provider-config"

// EncryptionKeyPath returns the file that `init --encrypt-secrets` makes.
func (c *ClusterRuntimeConfig) EncryptionKeyPath() string {
	return c.CertPath("kubeinit-encryption.yaml")
}

// EncryptsSecrets reports whether the API server uses that file.
func (c *ClusterRuntimeConfig) EncryptsSecrets() bool {
	file, _ := ArgValue(c.Cluster.APIServer.ExtraArgs, EncryptionFlag)
	return file == c.EncryptionKeyPath()
}

// EncryptSecrets has the API server use that file, unless the configuration names another.
func (c *ClusterRuntimeConfig) EncryptSecrets() {
	c.addAPIServerArg(EncryptionFlag, c.EncryptionKeyPath())
}
